"""The formats that the server and the client share. They need no package of an extra."""
