"""The column layout of FedEmoNet's features."""

MEL = slice(0, 64)
MFCC = slice(64, 77)
CHROMA = slice(77, 89)
CONTRAST = slice(89, 96)
PHASE_BINS = 16

# Saved models and results store these names: do not rename them.
# fmt: off
HANDCRAFTED_NAMES = (
    "f0_mean", "f0_std", "f0_p2", "f0_p20", "f0_median", "f0_p80", "f0_p98", "f0_range", "f0_central_range",
    "f0_fifth1", "f0_fifth2", "f0_fifth3", "f0_fifth4", "f0_fifth5", "f0_rise_rate", "f0_fall_rate", "f0_rising_share",
    "f0_steady_share", "f0_level_correlation", "f0_time_correlation", "f0_peak_position", "frame_jitter",
    "frame_shimmer", "level_mean", "level_std", "level_p2", "level_p20", "level_median", "level_p80", "level_p98",
    "level_range", "level_central_range", "level_fifth1", "level_fifth2", "level_fifth3", "level_fifth4",
    "level_fifth5", "level_voiced_mean", "level_voiced_std", "level_rise_rate", "level_fall_rate",
    "level_peak_position", "rhythm_0_2hz", "rhythm_2_4hz", "rhythm_4_8hz", "rhythm_8_16hz", "rhythm_16_32hz",
    "log_duration", "voiced_share", "pause_share", "syllable_rate", "voiced_run_rate", "voiced_run_log_length",
    "unvoiced_gap_log_length", "zero_crossing_rate", "wave_rms_db", "wave_abs_skewness", "wave_log_kurtosis",
    "harmonics_to_noise_mean", "harmonics_to_noise_std", "h1_minus_h2_mean", "h1_minus_h2_std", "h1_share_mean",
    "h1_share_std", "alpha_ratio_mean", "alpha_ratio_std", "hammarberg_index_mean", "hammarberg_index_std",
    "log_centroid_voiced_mean", "log_centroid_voiced_std", "log_bandwidth_voiced_mean", "log_bandwidth_voiced_std",
    "log_rolloff_voiced_mean", "log_rolloff_voiced_std", "flatness_db_voiced_mean", "flatness_db_voiced_std",
    "flux_voiced_mean", "flux_voiced_std", "log_centroid_unvoiced_mean", "log_bandwidth_unvoiced_mean",
    "log_rolloff_unvoiced_mean", "flatness_db_unvoiced_mean", "flux_unvoiced_mean", "band_0_150hz_voiced_mean",
    "band_150_300hz_voiced_mean", "band_300_500hz_voiced_mean", "band_500_1000hz_voiced_mean",
    "band_1000_2000hz_voiced_mean", "band_2000_3000hz_voiced_mean", "band_3000_5000hz_voiced_mean",
    "band_5000_8000hz_voiced_mean", "contrast0_voiced_mean", "contrast1_voiced_mean", "contrast2_voiced_mean",
    "contrast3_voiced_mean", "contrast4_voiced_mean", "contrast5_voiced_mean", "contrast6_voiced_mean", "mfcc0_mean",
    "mfcc0_std", "mfcc1_mean", "mfcc1_std", "mfcc2_mean", "mfcc2_std", "mfcc3_mean", "mfcc3_std", "mfcc4_mean",
    "mfcc4_std", "mfcc5_mean", "mfcc5_std", "mfcc6_mean", "mfcc6_std", "mfcc7_mean", "mfcc7_std", "mfcc8_mean",
    "mfcc8_std", "mfcc9_mean", "mfcc9_std", "mfcc10_mean", "mfcc10_std", "mfcc11_mean", "mfcc11_std", "mfcc12_mean",
    "mfcc12_std", "mfcc0_voiced_std", "mfcc1_voiced_std", "mfcc2_voiced_std", "mfcc3_voiced_std", "mfcc4_voiced_std",
    "mfcc5_voiced_std", "mfcc6_voiced_std", "mfcc7_voiced_std", "mfcc8_voiced_std", "mfcc9_voiced_std",
    "mfcc10_voiced_std", "mfcc11_voiced_std", "mfcc12_voiced_std", "mfcc0_change", "mfcc1_change", "mfcc2_change",
    "mfcc3_change", "mfcc4_change", "mfcc5_change", "mfcc6_change", "mfcc7_change", "mfcc8_change", "mfcc9_change",
    "mfcc10_change", "mfcc11_change", "mfcc12_change",
)
# fmt: on
