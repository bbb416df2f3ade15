# It runs under MindSpore, which is no dependency of ours.
collect_ignore_glob = ["record_mindir*.py"]
