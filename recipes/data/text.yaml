synthetic: false
