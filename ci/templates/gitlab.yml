# The suite in four shards on the emulated GPU, merged into one report.
# Include it from .gitlab-ci.yml, and set the CI/CD variable HSA_STRESS_GIT to hsa-stress's git URL.
default:
  image: rust:1.95-bookworm

hsa-stress-build:
  stage: build
  script: cargo install --locked --git "$HSA_STRESS_GIT" --root tools hsa-stress
  artifacts:
    paths: [tools/bin]

hsa-stress:
  stage: test
  needs: [hsa-stress-build]
  parallel: 4
  variables:
    # Fetched through the image's own apt sources. `debian:sid` follows Debian instead.
    HSA_STRESS_RUNTIME: "7.2.4"
  # For a GPU runner, add its tag and use --device hardware.
  script: >
    tools/bin/hsa-stress run --device emulated
    --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" --out "shards/$CI_NODE_INDEX"
  artifacts:
    when: always
    paths: [shards]

hsa-stress-report:
  stage: test
  needs: [hsa-stress-build, hsa-stress]
  when: always
  script: tools/bin/hsa-stress report shards/* --out results
  artifacts:
    when: always
    paths: [results]
    reports:
      junit: results/junit.xml
