# Add to .gitlab-ci.yml, for a runner that has the models mounted and a checkout of ckptconv in vendor/ckptconv.
verify-checkpoint:
  image: python:3.15
  variables:
    GIT_SUBMODULE_STRATEGY: normal
    MODEL: /models/candidate
    SOURCE: /models/original
  script:
    - pip install ./vendor/ckptconv
    - ckptconv verify "$MODEL" --against "$SOURCE" --engine vllm --tp 2 --gpu h100 --junit verify.xml
  artifacts:
    when: always
    reports:
      junit: verify.xml
