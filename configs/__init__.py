"""One short file an experiment. This file keeps ssl.py from hiding the standard library's ssl."""
