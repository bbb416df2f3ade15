# It runs under MindSpore, which is no dependency of ours.
collect_ignore = ["record_mindir.py"]
