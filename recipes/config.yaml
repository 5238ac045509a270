# Later entries win, so a group named on the command line wins over the recipe.
defaults:
  - schema
  - _self_
  - recipe@_global_: tiny
  - data: null
  - optimizer: null
