/* Denoises a WAV file of 16-bit mono sound at 16 kHz, with GTCRN as `opforge build` wrote it.
 * denoise.py builds and runs it:  cc denoise.c gtcrn.o -lm -o denoise && ./denoise noisy.wav clean.wav
 */
#include <complex.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gtcrn.h"

enum { SIZE = 512, HOP = 256, BINS = 257 };
static const double PI = 3.14159265358979323846;
static _Alignas(64) char workspace[GTCRN_WORKSPACE_SIZE];
static float complex roots[SIZE];

static void fail(const char *problem) {
    fprintf(stderr, "denoise: %s\n", problem);
    exit(1);
}

static void fft(const float complex *x, float complex *y, int size, int stride) {
    if (size == 1) {
        *y = *x;
        return;
    }
    fft(x, y, size / 2, 2 * stride);
    fft(x + stride, y + size / 2, size / 2, 2 * stride);
    for (int k = 0; k < size / 2; k++) {
        float complex even = y[k], odd = roots[k * stride] * y[k + size / 2];
        y[k] = even + odd;
        y[k + size / 2] = even - odd;
    }
}

/* Copies all that precedes the samples, and returns their number. */
static long copy_header(FILE *in, FILE *out) {
    uint32_t riff[3], chunk[2];
    if (fread(riff, 4, 3, in) != 3 || memcmp(riff, "RIFF", 4) || memcmp(riff + 2, "WAVE", 4)) fail("no WAV file");
    fwrite(riff, 4, 3, out);
    while (fread(chunk, 4, 2, in) == 2) {
        fwrite(chunk, 4, 2, out);
        if (!memcmp(chunk, "data", 4)) return chunk[1] / 2;
        uint16_t fields[8] = {0};
        for (uint32_t at = 0, word = 0; at < chunk[1] && fread(&word, 2, 1, in); at += 2) {
            if (at < sizeof fields) fields[at / 2] = word;
            fwrite(&word, 2, 1, out);
        }
        if (!memcmp(chunk, "fmt ", 4) && (fields[1] != 1 || fields[2] != 16000 || fields[7] != 16))
            fail("the sound must be 16-bit mono at 16 kHz");
    }
    fail("the file has no samples");
    return 0;
}

int main(int count, char **names) {
    if (count != 3) fail("usage: denoise NOISY.wav CLEAN.wav");
    FILE *in = fopen(names[1], "rb"), *out = in ? fopen(names[2], "wbx") : NULL;
    if (!out) fail("cannot read the first file, or the second exists");
    float window[SIZE], heard[SIZE] = {0}, sum[SIZE] = {0};
    for (int i = 0; i < SIZE; i++) {
        window[i] = sin(PI * i / SIZE);
        roots[i] = cexp(-2 * PI * I * i / SIZE);
    }
    gtcrn_reset(workspace);
    /* A frame's first half is complete once the next frame has been added, so the result lags by one hop. */
    for (long total = copy_header(in, out), done = -HOP; done < total; done += HOP) {
        int16_t samples[HOP] = {0};
        long left = total - done - HOP;
        if (left > 0 && !fread(samples, 2, left < HOP ? left : HOP, in)) fail("the file is cut short");
        memmove(heard, heard + HOP, sizeof heard / 2);
        for (int i = 0; i < HOP; i++) heard[HOP + i] = samples[i] / 32768.0f;

        float complex frame[SIZE], spectrum[SIZE];
        for (int i = 0; i < SIZE; i++) frame[i] = heard[i] * window[i];
        fft(frame, spectrum, SIZE, 1);
        if (gtcrn_run((const void *[]){spectrum}, (void *[]){spectrum}, workspace)) fail("see gtcrn.h");
        for (int k = 1; k < BINS - 1; k++) spectrum[SIZE - k] = conjf(spectrum[k]);
        fft(spectrum, frame, SIZE, 1);
        for (int i = 0; i < SIZE; i++) sum[i] += crealf(frame[(SIZE - i) % SIZE]) / SIZE * window[i];

        for (int i = 0; i < HOP; i++) samples[i] = lrintf(fmaxf(fminf(sum[i] * 32768, 32767), -32768));
        if (done >= 0) fwrite(samples, 2, total - done < HOP ? total - done : HOP, out);
        memmove(sum, sum + HOP, sizeof sum / 2);
        memset(sum + HOP, 0, sizeof sum / 2);
    }
    if (fclose(out)) fail("cannot write the result");
    return 0;
}
