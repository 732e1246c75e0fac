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
  - Start: [index.md, limits.md, conventions.md]
  - Formulas: [formulas.md, multilevel.md, command-line.md]
  - Any model: [models.md, labels.md, forecasting.md, missing-data.md, sampling.md, diagnostics.md, planner.md, calibration.md, evidence.md]
  - At scale: [large-data.md, batches.md, scale.md, storage.md]
  - Regression: [regression.md, bases.md, gaussian-processes.md, point-estimates.md, understanding-a-fit.md]
  - Closed forms: [conjugate.md, circular.md, markov.md]
  - Other tools: [numpyro.md, scikit-learn.md, plots.md]
  - Reference: [api.md, speed.md, architecture.md]
