/* ortcache for native apps that embed it:
 *
 *     const OrtApi *ort = ortcache_wrap(OrtGetApiBase())->GetApi(ORT_API_VERSION);
 *
 * Sessions that are created through that table come from the cache where they can. Make every call
 * on their options through it too. If onnxruntime is linked statically, do not use its exported
 * functions OrtSessionOptionsAppendExecutionProvider_*, which ortcache then cannot see.
 *
 * `ortcache env --native-dir` prints the folder that has this header, the library, and its files
 * for CMake and pkg-config.
 */
#ifndef ORTCACHE_H
#define ORTCACHE_H

#ifdef __cplusplus
extern "C" {
#endif

struct OrtApiBase;

/* This never fails: it returns `base` itself if it cannot wrap it. The result is valid for as long
 * as `base` is. */
const struct OrtApiBase *ortcache_wrap(const struct OrtApiBase *base);

#ifdef __cplusplus
}
#endif

#endif
