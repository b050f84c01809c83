"""What all clouds of machines share: matching a catalog, compiling, observing, SSH, bootstrapping and timers."""
