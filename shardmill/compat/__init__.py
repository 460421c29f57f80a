"""Front ends with the names and behaviour of five outside code bases. Import the one that you need."""
