"""Process images, for programs that cannot save: the frame, and the engines behind it."""
