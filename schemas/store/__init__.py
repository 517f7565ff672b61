"""How events are stored: columns, attribute names, reasons for loss, and where files are."""
