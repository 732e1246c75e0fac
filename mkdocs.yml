site_name: jbayes
strict: true
theme:
  name: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc:
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            inherited_members: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            # Docstrings explain only the arguments that need it.
            docstring_options: {warnings: false}
nav:
  - Start: [index.md, limits.md]
  - Fit a formula: [formulas.md, multilevel.md, command-line.md]
  - Write a model: [models.md, labels.md, forecasting.md, missing-data.md]
  - Check and compare: [diagnostics.md, evidence.md, plots.md]
  - Scale up: [large-data.md, batches.md, storage.md, scale.md]
  - Come from another tool: [numpyro.md, scikit-learn.md]
  - Fit a curve: [regression.md, bases.md, gaussian-processes.md, point-estimates.md, understanding-a-fit.md]
  - Use a closed form: [conjugate.md, circular.md, markov.md]
  - Reference: [conventions.md, sampling.md, planner.md, calibration.md, speed.md, api.md, architecture.md]
