/* This file has the normalizer, pre-tokenizer and decoder that each class of transformers 5 builds from
 * tokenizer_config.json. */
#include <string.h>

#include "common/base/paths.h"
#include "common/base/spelling.h"
#include "common/formats/tokenizer_folder.h"
#include "common/formats/tokenizer_json.h"

static const char QWEN_PATTERN[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| "
                                   "?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";
static const char MISTRAL_PATTERN[] =
    "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]*[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]+|"
    "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]+[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]*|"
    "\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

static const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static json_t *pre_tokenizer_of(const json_t *root, const char *type) {
    return lm_tokenizer_json_step(json_object_get(root, "pre_tokenizer"), "pretokenizers", type);
}

bool lm_tokenizer_adds_prefix_space(const json_t *root) {
    const json_t *metaspace = pre_tokenizer_of(root, "Metaspace");
    if (metaspace && strcmp(text_at(metaspace, "prepend_scheme"), "never") != 0 &&
        !json_is_false(json_object_get(metaspace, "add_prefix_space")))
        return true;
    return lm_json_is_on(pre_tokenizer_of(root, "ByteLevel"), "add_prefix_space") ||
           lm_tokenizer_json_step(json_object_get(root, "normalizer"), "normalizers", "Prepend");
}

static json_t *byte_level(bool add_prefix_space, bool use_regex) {
    return json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", add_prefix_space, "trim_offsets", true,
                     "use_regex", use_regex);
}

static json_t *split(const char *pattern) {
    return json_pack("{ss s{ss} ss sb}", "type", "Split", "pattern", "Regex", pattern, "behavior", "Isolated", "invert",
                     false);
}

/* The class alone replaces nothing. SmolLM2 and OLMo 2 name GPT2Tokenizer, but were trained with their files' own
 * steps. A file that is being made from vocab.json has no steps yet. This takes over `steps`. */
static json_t *if_prefix_differs(json_t *steps, const json_t *root, const json_t *config) {
    if (!pre_tokenizer_of(root, "ByteLevel")) {
        json_object_set_new(steps, "decoder", byte_level(true, true));
        return steps;
    }
    if (lm_json_is_on(config, "add_prefix_space") != lm_tokenizer_adds_prefix_space(root)) return steps;
    json_decref(steps);
    return NULL;
}

static json_t *gpt2_steps(const json_t *root, const json_t *config) {
    json_t *pre_tokenizer = byte_level(lm_json_is_on(config, "add_prefix_space"), true);
    return if_prefix_differs(json_pack("{sn so}", "normalizer", "pre_tokenizer", pre_tokenizer), root, config);
}

static json_t *neox_steps(const json_t *root, const json_t *config) {
    json_t *steps = gpt2_steps(root, config);
    if (steps) json_object_set_new(steps, "normalizer", json_pack("{ss}", "type", "NFC"));
    return steps;
}

static json_t *qwen_steps(const json_t *root, const json_t *config) {
    json_t *steps =
        json_pack("{s{ss} s{ss s[oo]}}", "normalizer", "type", "NFC", "pre_tokenizer", "type", "Sequence",
                  "pretokenizers", split(QWEN_PATTERN), byte_level(lm_json_is_on(config, "add_prefix_space"), false));
    return if_prefix_differs(steps, root, config);
}

static json_t *metaspace(const char *scheme, bool splits) {
    return json_pack("{ss ss ss sb}", "type", "Metaspace", "replacement", LM_SPACE_MARK, "prepend_scheme", scheme,
                     "split", splits);
}

static json_t *byte_fallback_steps(const char *scheme, bool strips_prefix) {
    json_t *decoders = json_pack("[{ss s{ss} ss} {ss} {ss}]", "type", "Replace", "pattern", "String", LM_SPACE_MARK,
                                 "content", " ", "type", "ByteFallback", "type", "Fuse");
    if (strips_prefix)
        json_array_append_new(decoders,
                              json_pack("{ss ss si si}", "type", "Strip", "content", " ", "start", 1, "stop", 0));
    return json_pack("{sn so s{ss so}}", "normalizer", "pre_tokenizer", metaspace(scheme, false), "decoder", "type",
                     "Sequence", "decoders", decoders);
}

static json_t *llama_steps(const json_t *root, const json_t *config) {
    (void)root;
    bool prefix = !json_is_false(json_object_get(config, "add_prefix_space"));
    return byte_fallback_steps(!prefix ? "never" : lm_json_is_on(config, "legacy") ? "always" : "first", prefix);
}

static json_t *code_llama_steps(const json_t *root, const json_t *config) {
    (void)root;
    return byte_fallback_steps(json_is_false(json_object_get(config, "add_prefix_space")) ? "never" : "first", true);
}

/* T5's own file has these steps already. Flan-T5's lacks WhitespaceSplit, and so keeps a space at the end of a text. */
static json_t *t5_steps(const json_t *root, const json_t *config) {
    (void)config;
    if (pre_tokenizer_of(root, "WhitespaceSplit") && lm_tokenizer_adds_prefix_space(root)) return NULL;
    return json_pack("{sO? s{ss s[{ss} o]} so}", "normalizer",
                     lm_tokenizer_json_step(json_object_get(root, "normalizer"), "normalizers", "Precompiled"),
                     "pre_tokenizer", "type", "Sequence", "pretokenizers", "type", "WhitespaceSplit",
                     metaspace("always", true), "decoder", metaspace("always", true));
}

#define END_OF_TEXT "\"eos_token\": \"<|endoftext|>\", \"unk_token\": \"<|endoftext|>\""
#define LLAMA_TOKENS "\"unk_token\": \"<unk>\", \"bos_token\": \"<s>\", \"eos_token\": \"</s>\""
#define INFILLING_TOKENS                                                                                               \
    "\"prefix_token\": \"" LM_SPACE_MARK "<PRE>\", \"middle_token\": \"" LM_SPACE_MARK                                 \
    "<MID>\", \"suffix_token\": \"" LM_SPACE_MARK "<SUF>\", \"eot_token\": \"" LM_SPACE_MARK                           \
    "<EOT>\", \"fill_token\": \"<FILL_ME>\""

#define ROBERTA_TOKENS                                                                                                 \
    "\"sep_token\": \"</s>\", \"pad_token\": \"<pad>\", \"cls_token\": \"<s>\", \"mask_token\": \"<mask>\""

enum { GPT2, NEOX, QWEN, LLAMA, CODE_LLAMA, T5, ROBERTA, CLASSES };

static const lm_tokenizer_class classes[CLASSES] = {
    [GPT2] = {"GPT2Tokenizer", "{" END_OF_TEXT ", \"bos_token\": \"<|endoftext|>\"}", gpt2_steps},
    [NEOX] = {"GPTNeoXTokenizer", "{" END_OF_TEXT ", \"bos_token\": \"<|endoftext|>\", \"pad_token\": \"<|padding|>\"}",
              neox_steps},
    [QWEN] = {"Qwen2Tokenizer", "{" END_OF_TEXT ", \"pad_token\": \"<|endoftext|>\"}", qwen_steps},
    [LLAMA] = {"LlamaTokenizer", "{" LLAMA_TOKENS "}", llama_steps},
    [CODE_LLAMA] = {"CodeLlamaTokenizer", "{" LLAMA_TOKENS ", " INFILLING_TOKENS "}", code_llama_steps},
    [T5] = {"T5Tokenizer", "{\"unk_token\": \"<unk>\", \"eos_token\": \"</s>\", \"pad_token\": \"<pad>\"}", t5_steps},
    [ROBERTA] = {"RobertaTokenizer", "{" LLAMA_TOKENS ", " ROBERTA_TOKENS "}", gpt2_steps},
};

/* These model types and other class names stand for each class. */
static const char *const synonyms[CLASSES] = {
    [GPT2] = "gpt2 gpt_neo gptj gpt_bigcode opt phi starcoder2 codegen dbrx CodeGenTokenizer",
    [NEOX] = "gpt_neox olmo olmoe mpt mamba mamba2 falcon_mamba rwkv",
    [QWEN] = "qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_next qwen3_vl",
    [LLAMA] = "",
    [CODE_LLAMA] = "code_llama",
    [T5] = "t5 mt5 switch_transformers MT5Tokenizer",
    [ROBERTA] = "roberta bart longformer BartTokenizer LongformerTokenizer",
};

/* Under these model types and class names, transformers takes TokenizersBackend. */
static const char CLASSLESS_TYPES[] = "mistral mixtral ministral olmo2 phi3 deepseek_v2 deepseek_v3";
static const char CLASSLESS_NAMES[] = "PreTrainedTokenizer TokenizersBackend PythonBackend";

const lm_tokenizer_class *lm_tokenizer_class_named(const char *name) {
    for (int kind = 0; kind < CLASSES && *name; kind++)
        if (strcmp(name, classes[kind].name) == 0 || lm_is_listed(synonyms[kind], name)) return &classes[kind];
    return NULL;
}

/* The name has no suffix Fast. */
static lm_path stated_class(const lm_tokenizer_folder *folder) {
    const char *stated = text_at(folder->config, "tokenizer_class");
    if (!*stated) stated = text_at(folder->model, "tokenizer_class");
    return lm_path_of("%.*s", (int)(strlen(stated) - (lm_ends_with(stated, "Fast") ? strlen("Fast") : 0)), stated);
}

lm_path lm_tokenizer_class_asked_for(const lm_tokenizer_folder *folder, bool is_sentencepiece) {
    const char *type = text_at(folder->model, "model_type");
    const lm_tokenizer_class *of_type = lm_tokenizer_class_named(type);
    lm_path name = stated_class(folder);
    if (lm_is_listed(CLASSLESS_NAMES, name.text) || (is_sentencepiece && lm_is_listed(CLASSLESS_TYPES, type)))
        name.text[0] = '\0';
    if (of_type && (!name.text[0] || strcmp(type, "qwen2") == 0)) return lm_path_of("%s", of_type->name);
    /* These types have classes of their own, which change a SentencePiece model's ids or steps. */
    bool has_own_class =
        strstr(type, "gemma") || lm_is_listed("xlm-roberta albert camembert xlnet mbart pegasus big_bird "
                                              "deberta-v2 marian m2m_100 xglm reformer rembert",
                                              type);
    return !name.text[0] && has_own_class ? lm_path_of("model_type %s", type) : name;
}

static bool has_qwens_steps(const json_t *root) {
    const json_t *steps = json_object_get(json_object_get(root, "pre_tokenizer"), "pretokenizers");
    const json_t *last = json_array_get(steps, 1);
    json_t *wanted = split(QWEN_PATTERN);
    bool same = json_array_size(steps) == 2 && json_equal(json_array_get(steps, 0), wanted) &&
                last == pre_tokenizer_of(root, "ByteLevel") && json_is_false(json_object_get(last, "use_regex"));
    json_decref(wanted);
    return same && strcmp(text_at(json_object_get(root, "normalizer"), "type"), "NFC") == 0;
}

bool lm_tokenizer_is_qwens(const json_t *root) {
    json_t *model = json_object_get(root, "model"), *token;
    size_t index;
    /* The class adds each special token again, with none of these flags. */
    json_array_foreach(json_object_get(root, "added_tokens"), index, token) {
        if (lm_json_is_on(token, "special") &&
            (lm_json_is_on(token, "lstrip") || lm_json_is_on(token, "rstrip") || lm_json_is_on(token, "single_word") ||
             lm_json_is_on(token, "normalized")))
            return false;
    }
    return has_qwens_steps(root) && strcmp(text_at(json_object_get(root, "decoder"), "type"), "ByteLevel") == 0 &&
           json_object_get(model, "merges") && !lm_json_is_on(model, "ignore_merges") &&
           !lm_json_is_on(model, "byte_fallback") && !*text_at(model, "unk_token");
}

/* The name is empty where transformers runs the file as it is. config.json counts only beside tokenizer_config.json. */
static lm_path class_name(const lm_tokenizer_folder *folder, const json_t *root) {
    if (!folder->config || folder->is_converted) return (lm_path){""};
    const char *type = text_at(folder->model, "model_type");
    lm_path name = stated_class(folder);
    bool asks_for_qwens = strcmp(type, "qwen2") == 0 || (strcmp(type, "qwen3") == 0 && !name.text[0]);
    if (asks_for_qwens && has_qwens_steps(root)) return lm_path_of("%s", classes[QWEN].name);
    if (lm_is_listed(CLASSLESS_TYPES, type) || lm_is_listed(CLASSLESS_NAMES, name.text)) name.text[0] = '\0';
    return name;
}

/* A class that was made for another kind of vocabulary is a mistake in the config, as in DeepSeek's. */
static bool fits(int kind, const json_t *root) {
    const json_t *model = json_object_get(root, "model");
    if (kind == ROBERTA) return false; /* Its tokenizer.json is run as it is. */
    if (kind == T5) return json_is_array(json_object_get(model, "vocab"));
    if (!json_object_get(model, "merges")) return false;
    bool is_byte_level = pre_tokenizer_of(root, "ByteLevel") != NULL;
    return kind == LLAMA || kind == CODE_LLAMA ? !is_byte_level && lm_json_is_on(model, "byte_fallback")
                                               : is_byte_level;
}

const lm_tokenizer_class *lm_tokenizer_class_of(const lm_tokenizer_folder *folder, const json_t *root) {
    lm_path name = class_name(folder, root);
    for (int kind = 0; kind < CLASSES; kind++)
        if (strcmp(name.text, classes[kind].name) == 0 && fits(kind, root)) return &classes[kind];
    return NULL;
}

/* transformers honours fix_mistral_regex for a vocabulary above 100,000, beside a model that an older version saved. */
static void fix_mistral_regex(json_t *changes, const lm_tokenizer_folder *folder, const json_t *root) {
    const char *version = text_at(folder->model, "transformers_version"), *type = text_at(folder->model, "model_type");
    bool is_mistral = !*type || lm_is_listed("mistral mistral3 voxtral ministral pixtral", type);
    const json_t *pre_tokenizer = json_object_get(root, "pre_tokenizer");
    if (!lm_json_is_on(folder->config, "fix_mistral_regex") || !folder->model ||
        (*version && (*version >= '5' || !is_mistral)) || !json_object_get(pre_tokenizer, "pretokenizers") ||
        json_object_size(json_object_get(json_object_get(root, "model"), "vocab")) <= 100000)
        return;
    json_t *fixed = json_deep_copy(pre_tokenizer);
    json_array_set_new(json_object_get(fixed, "pretokenizers"), 0, split(MISTRAL_PATTERN));
    json_object_set_new(changes, "pre_tokenizer", fixed);
}

lm_status lm_tokenizer_change_steps(json_t *changes, const lm_tokenizer_folder *folder, const json_t *root,
                                    lm_error *err) {
    const lm_tokenizer_class *known = lm_tokenizer_class_of(folder, root);
    const json_t *prefix = json_object_get(folder->config, "add_prefix_space");
    lm_path name = class_name(folder, root);
    if (!known && name.text[0] && json_is_boolean(prefix) &&
        json_is_true(prefix) != lm_tokenizer_adds_prefix_space(root))
        return lm_refuse(err,
                         "%s: add_prefix_space contradicts " LM_TOKENIZER_FILE
                         ", and is not supported for this file as a %.60s; remove the key, or save the tokenizer again "
                         "with transformers",
                         lm_path_join(folder->path, LM_TOKENIZER_CONFIG_FILE).text, name.text);
    json_t *steps = known ? known->steps(root, folder->config) : NULL;
    if (steps) json_object_update_new(changes, steps);
    fix_mistral_regex(changes, folder, root);
    return LM_OK;
}
