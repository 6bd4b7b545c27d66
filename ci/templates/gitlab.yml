# The suite in four shards on the emulated GPU, merged into one report.
# Include it from .gitlab-ci.yml, and set the CI/CD variable HSA_STRESS_GIT to hsa-stress's git URL.
#
# To test a GPU, give the job `hsa-stress` an image with ROCm and the tag of a runner that passes in
# /dev/kfd and /dev/dri. Then remove HSA_STRESS_RUNTIME, and use --device hardware.
.hsa-stress:
  stage: test
  image: rust:1.95-bookworm

hsa-stress-build:
  extends: .hsa-stress
  script: cargo install --locked --git "$HSA_STRESS_GIT" --root tools hsa-stress
  artifacts:
    paths: [tools/bin]

hsa-stress:
  extends: .hsa-stress
  needs: [hsa-stress-build]
  parallel: 4
  variables:
    # Fetched through the image's own apt sources. `debian:sid` follows Debian instead.
    HSA_STRESS_RUNTIME: "7.2.4"
  script: >
    tools/bin/hsa-stress run --device emulated
    --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" --out "shards/$CI_NODE_INDEX"
  artifacts:
    when: always
    paths: [shards]

hsa-stress-report:
  extends: .hsa-stress
  needs: [hsa-stress-build, hsa-stress]
  when: always
  script: tools/bin/hsa-stress report shards/* --out results
  artifacts:
    when: always
    paths: [results]
    reports:
      junit: results/junit.xml
