"""One adapter for each of TRL's trainers. Only this folder knows how the trainers differ."""
