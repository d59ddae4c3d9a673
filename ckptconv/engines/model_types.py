"""The model types that an engine treats apart, in lists too long for the table of rules."""

# transformers renames or regroups their linears as it loads them, beyond what `LoaderNames` follows. A
# compressed-tensors config that names their stored modules suits other engines, but can mislead transformers.
# `make audit` checks this list.
RENAMED_ON_LOAD = frozenset(
    """
    altclip audio-spectrogram-transformer axk2 bailing_hybrid cohere_asr_v2 cosmos3_edge cosmos3_omni csm deepseek_v4
    depth_pro dinov2_with_registers dinov3_vit dory ergo ernie4_5_vl_moe exaone fuyu gradium_phonon_tts granite_speech
    granite_speech_plus gte hrm_text hy_v3 hy_v4 hy_v4_vl hy_v4_vl_text ibert ijepa inkling2 inkling2_loop
    inkling2_loop_text inkling2_text inkling_mm_model jina_embeddings_v3 kimi_k25 kimi_linear kyutai_speech_to_text
    laguna lara_mini lfm3 lfm3_vl lfm3_vl_vision liquid_codec llava_onevision1_5 lw_detr mask2former mimi minicpm5_moe
    minimax_m3_vl mistral_large4 mistral_large4_text molmo3 nemo_speechlm neomme nomic_bert oneformer ovis2_5 param2moe
    phimoe pi0 pi05 pixio pp_doclayout_v3 pp_doclayout_v4 qianfan_ocr radio rf_detr sam3_tracker sam3_tracker_video
    sam3_video sapiens2 sarvam_moe segformer shieldgemma2 speech-encoder-decoder step3p7 swin t5gemma2 timesfm2_5 tipsv2
    tipsv2_text_model ultrabert ultravbert vision-encoder-decoder vit_mae vit_msn vivit zamba zamba2
    """.split()  # noqa: SIM905
)
