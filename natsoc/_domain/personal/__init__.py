"""Personal data: marked fields, their encryption, and erasing them by destroying their keys.

A store's codec has a `MarkedFields`, which knows the marks of its event classes. At a write, that
splits an event into a payload that has the replacements, and each owner's values. `Sealing`
encrypts those values at the commit, and decrypts them for a read.

`keys/` holds the keyring, and is the only part that needs `cryptography`. Nothing in this folder
imports a store or a command: a store gives its keyring an `ErasableStore` instead.
"""
