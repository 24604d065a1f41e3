site_name: jaxgcl
theme: readthedocs
nav:
  - index.md
  - Guides:
      - Predict a label: predict.md
      - Predict the future: time.md
      - Recommend: recommend.md
      - A typed graph: typed.md
      - Tomorrow's data: later.md
      - A large graph: scale.md
      - Extending: extending.md
      - Comparing methods: compare.md
      - Collections of graphs: collections.md
      - Accelerators: accelerators.md
  - Reference:
      - Your own data: data.md
      - Command line: cli.md
      - The default method: default.md
      - Methods: methods.md
      - Speed: speed.md
      - Results: results.md
      - API reference: api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 2
