"""How a sweep runs, held as data: its tiles, its loop nests and their blocking, and its memory."""
