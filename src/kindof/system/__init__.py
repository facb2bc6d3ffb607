"""Operating system services: files, locks, the cache, threads, processes and downloads."""
