"""The node itself: the agent's paths, processes, files and tools."""
