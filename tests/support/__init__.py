"""What the tests share: real daemons, a proxy that breaks links, a raw peer, and file trees."""
