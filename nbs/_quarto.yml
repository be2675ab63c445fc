project:
  type: website
  output-dir: _docs

format:
  html:
    theme: default # the others load fonts from the network
    css: styles.css
    toc: true
    toc-expand: 1
    code-overflow: wrap
    tbl-colwidths: false
    grid:
      body-width: 950px

website:
  title: fastrl_lite
  page-navigation: true
  sidebar:
    style: docked
    search: true
    contents:
      - index.ipynb
      - section: Collect
        contents: [01_rows.ipynb, 02_steppers.ipynb, 03_pipes.ipynb]
      - section: Store and scale
        contents: [04_buffers.ipynb, 19_samplers.ipynb, 05_workers.ipynb, 06_redis.ipynb, 07_stores.ipynb, 08_ray.ipynb]
      - section: Use
        contents: [09_training.ipynb, 18_on_policy.ipynb, 21_multi_agent.ipynb, 20_datasets.ipynb, 22_text.ipynb, 10_seeing.ipynb, 23_sb3.ipynb, 11_interop.ipynb, 12_cli.ipynb]
      - section: Reference
        contents: [13_formats.ipynb, 14_benchmarks.ipynb, 15_api.ipynb, 16_switching.ipynb, 17_contributing.ipynb]
