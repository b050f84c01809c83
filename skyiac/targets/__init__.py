"""One folder per target, each behind the protocol in `target`. Nothing outside branches on a target's name."""
