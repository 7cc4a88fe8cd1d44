/* A sherpa-onnx app that prints a sum of the samples of one word: speak VOICE TOKENS */
#include <sherpa-onnx/c-api/c-api.h>
#include <stdio.h>

int main(int argc, char **argv) {
    SherpaOnnxOfflineTtsConfig config = {
        .model.vits = {
            .model = argv[1], .tokens = argv[2], .noise_scale = 1e-30f, .noise_scale_w = 1e-30f}};
    const SherpaOnnxOfflineTts *tts = SherpaOnnxCreateOfflineTts(&config);
    const int32_t phonemes[] = {'h', 0x259, 'l', 'o', 0x28a, '.'}, count = 6;
    SherpaOnnxGenerationConfig text = {.speed = 1,
                                       .phoneme_codepoints = phonemes,
                                       .phoneme_codepoints_lens = &count,
                                       .phoneme_codepoints_num_sentences = 1};
    const SherpaOnnxGeneratedAudio *audio =
        SherpaOnnxOfflineTtsGenerateWithConfig(tts, "Hello.", &text, NULL, NULL);
    double sum = 0;
    for (int i = 0; i < audio->n; i++) sum += audio->samples[i] * (double)i;
    printf("%a\n", sum);
    return audio->n < 5000;
}
