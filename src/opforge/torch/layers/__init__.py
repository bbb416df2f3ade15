"""What the layers rest on. Their classes are one folder up, because pickles name the modules that hold them."""
