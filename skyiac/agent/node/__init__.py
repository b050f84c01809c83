"""What every agent process needs of the node: paths, processes, files, tools and the daemon's control socket."""
