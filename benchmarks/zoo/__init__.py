"""Published models, on every backend and from both saved formats, beside OpenVINO's own reader."""
