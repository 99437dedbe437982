"""The sample families, which describe the calls that each op is tested on, and the axes that they are made of.

`opdb.model.families` explains axes, options and their traits. In every module here, `p` holds the value that was picked
on each axis, and `require` leaves out the picks that don't go together. A function under `@family` returns the call for
`p`. The `labels` of a call become tags of its sample, which known issues can select.

A family named `BAD_...`, `MISMATCHED` or `misuse` holds invalid calls, which the op has to refuse.
"""
