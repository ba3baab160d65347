//! Takes each wait out of an exchange's machine code. The emulator must object.
