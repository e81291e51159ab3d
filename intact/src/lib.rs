//! Message passing that checks every byte with a CRC and resends what was damaged.
