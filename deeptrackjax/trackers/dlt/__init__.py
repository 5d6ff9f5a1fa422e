"""DLT: Wang and Yeung, NIPS 2013."""
