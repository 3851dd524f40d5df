"""The server's own disk, which both back ends use: uploads, checkpoint folders and the trash."""
