# A tag such as v0.1.0 makes a release. CONTRIBUTING.md lists the settings that it reads.
name: release

on:
  push:
    tags: ["v*"]

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Check that the tag, the code and the chart have one version
        run: |
          code=$(PYTHONPATH=pkg/core python -c 'from kubeletkit.internal import VERSION; print(VERSION)')
          for found in "$code" $(sed -nE 's/^(version|appVersion): //p' deploy/chart/Chart.yaml); do
            if [[ v$found != "$GITHUB_REF_NAME" ]]; then
              echo "::error::The tag is $GITHUB_REF_NAME, but the code or the chart says $found"
              exit 1
            fi
          done
      - name: Build the wheel and the chart
        run: |
          pip install --no-deps --require-hashes -r tools/requirements/dev.txt
          python -m build --outdir dist/python
          python -m venv "$RUNNER_TEMP/user"
          "$RUNNER_TEMP/user/bin/pip" install dist/python/*.whl
          "$RUNNER_TEMP/user/bin/kubeletkit" --version
          helm lint --strict deploy/chart
          helm package deploy/chart --destination dist/chart
      - name: Build the images
        run: |
          for target in production full; do
            docker build -f deploy/Containerfile --target "$target" -t "kubeletkit:$target" \
              --label "org.opencontainers.image.revision=$GITHUB_SHA" \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
            docker run --rm "kubeletkit:$target" plugin --dra --dry-run \
              --resource example.com/null --path /dev/null
          done
          bytes=$(docker run --rm --entrypoint du kubeletkit:production -sb /opt/kubeletkit | cut -f1)
          echo "The production image has $bytes bytes of packages, and may have 80 MB"
          ((bytes <= 80000000))
          mkdir dist/images
          docker save kubeletkit:production | gzip >dist/images/kubeletkit-production.tar.gz
          docker save kubeletkit:full | gzip >dist/images/kubeletkit-full.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  # The jobs that can publish run none of the project's code, and none of its dependencies'.
  release:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
      - run: gh release create "$GITHUB_REF_NAME" dist/*/* --verify-tag --generate-notes --draft
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}

  wheel:
    needs: build
    if: vars.PUBLISH_WHEEL == 'true'
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write # For trusted publishing, which needs no stored token.
    steps:
      - uses: actions/download-artifact@v4
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: dist/python

  image:
    needs: build
    if: vars.IMAGE != ''
    runs-on: ubuntu-24.04
    environment: release
    steps:
      - uses: actions/download-artifact@v4
      - name: Push the images
        env:
          IMAGE: ${{ vars.IMAGE }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" -u "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          for target in production full; do
            name=$IMAGE:${GITHUB_REF_NAME#v}-$target
            name=${name%-production}
            docker load -i "dist/images/kubeletkit-$target.tar.gz"
            docker tag "kubeletkit:$target" "$name"
            docker push "$name"
          done
