"""The registry of all that training changes, and how it is rewound, saved and restored."""
