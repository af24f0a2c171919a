package checkpoint

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/reshard"
)

// header has 4 heads and 2 KV heads of 2 rows each, a hidden size of 6, and 3 layers.
const header = `{
"model.embed_tokens.weight": [5, 6], "model.norm.weight": [6], "scale": [],
"model.layers.0.self_attn.q_proj.weight": [8, 6], "model.layers.0.self_attn.k_proj.bias": [4],
"model.layers.0.self_attn.o_proj.weight": [6, 8], "model.layers.0.self_attn.o_proj.bias": [6],
"model.layers.0.self_attn.qkv_proj.weight": [16, 6], "model.layers.0.mlp.gate_up_proj.weight": [12, 6],
"model.layers.1.mlp.experts.0.w2.weight": [6, 4], "model.layers.1.mlp.experts.2.w2.weight": [6, 4],
"model.layers.2.mlp.experts.gate_up_proj": [3, 8, 6], "model.layers.2.mlp.experts.down_proj": [3, 4, 6],
"model.layers.2.odd.weight": [2, 2]}`

const tinyConfig = `{"num_hidden_layers": 2, "hidden_size": 6, "intermediate_size": 10, "vocab_size": 5,
"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 2}`

func safetensorsFile(shapes string) string {
	text := strings.NewReplacer(": [", `: {"dtype": "BF16", "shape": [`, "]", "]}").Replace(shapes)
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(text)))) + text
}

func directory(t testing.TB, files map[string]string) string {
	dir := t.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestWhoHasWhat(t *testing.T) {
	model, err := Read(directory(t, map[string]string{"model.safetensors": safetensorsFile(header), "config.json": tinyConfig}))
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ why, mesh, tensor, want string }{
		{"the last shard is empty", "fsdp=4", "embed_tokens.weight", "[0:2, 0:6][0] [2:4, 0:6][1] [4:5, 0:6][2]"},
		{"a scalar is replicated", "fsdp=2", "scale", "[][0 1]"},
		{"replicas are outermost", "tp=2,replicas=2", "q_proj.weight", "[0:4, 0:6][0 2] [4:8, 0:6][1 3]"},
		{"FSDP splits each TP shard", "fsdp=2,tp=2", "q_proj.weight", "[0:2, 0:6][0] [2:4, 0:6][2] [4:6, 0:6][1] [6:8, 0:6][3]"},
		{"rowwise splits the inputs", "tp=2", "o_proj.weight", "[0:6, 0:4][0] [0:6, 4:8][1]"},
		{"and replicates the bias", "tp=2", "o_proj.bias", "[0:6][0 1]"},
		{"KV heads are replicated", "tp=4", "k_proj.bias", "[0:2][0 1] [2:4][2 3]"},
		{"each fused part is split", "tp=2", "qkv_proj.weight", "[0:4, 0:6][0] [8:10, 0:6][0] [12:14, 0:6][0] [4:8, 0:6][1] [10:12, 0:6][1] [14:16, 0:6][1]"},
		{"FSDP cuts across fused parts", "tp=2,fsdp=3", "mlp.gate_up_proj.weight", "[0:2, 0:6][0] [2:3, 0:6][2] [6:7, 0:6][2] [7:9, 0:6][4] [3:5, 0:6][1] [5:6, 0:6][3] [9:10, 0:6][3] [10:12, 0:6][5]"},
		{"a tied embedding is at both ends", "pp=3", "embed_tokens.weight", "[0:5, 0:6][0 2]"},
		{"the final norm is last", "pp=3", "model.norm.weight", "[0:6][2]"},
		{"a layer has one stage", "pp=2", "odd.weight", "[0:2, 0:2][1]"},
		{"an expert has one rank", "ep=2", "experts.2.w2.weight", "[0:6, 0:4][1]"},
		{"all else is on each", "ep=2", "q_proj.weight", "[0:8, 0:6][0 1]"},
		{"stacked experts", "ep=2", "experts.gate_up_proj", "[0:2, 0:8, 0:6][0] [2:3, 0:8, 0:6][1]"},
		{"stacked and fused", "tp=2", "experts.gate_up_proj", "[0:3, 0:2, 0:6][0] [0:3, 4:6, 0:6][0] [0:3, 2:4, 0:6][1] [0:3, 6:8, 0:6][1]"},
	} {
		mesh, err := ParseMesh(c.mesh)
		if err != nil {
			t.Fatal(err)
		}
		tensors, unsplit, err := model.Tensors(mesh, mesh, 0)
		if err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, s := range tensors[slices.IndexFunc(tensors, func(t reshard.Tensor) bool { return strings.HasSuffix(t.Name, c.tensor) })].To {
			got = append(got, fmt.Sprintf("%v%v", s.Box, s.Ranks))
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%s: got %v, want %s", c.why, got, c.want)
		}
		if want := []string{"model.layers.2.mlp.experts.down_proj", "model.layers.2.odd.weight"}; slices.Equal(unsplit, want) != (mesh.TP > 1) {
			t.Errorf("%s leaves %v unsplit", c.mesh, unsplit)
		}
	}
}

func TestAnIndexMustMatchItsFiles(t *testing.T) {
	for index, want := range map[string]string{
		`{"weight_map": {"a": "1.safetensors", "c": "1.safetensors"}}`: `index.json:1:44: 1.safetensors has no tensor "c"`,
		`{"weight_map": {"a": "2.safetensors"}}`:                       "2.safetensors: no such file",
		`{}`:                                                           "no tensors",
	} {
		_, err := Read(directory(t, map[string]string{"model.safetensors.index.json": index, "1.safetensors": safetensorsFile(`{"a": [1], "b": [2]}`)}))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

// FuzzModel checks that whatever is read and sharded without an error can be planned.
func FuzzModel(f *testing.F) {
	f.Add(tinyConfig, "", "fsdp=3,pp=2", "tp=4,replicas=2")
	f.Add(tinyConfig, header, "ep=2,fsdp=2,tp=2", "pp=3,tp=4")
	f.Fuzz(func(t *testing.T, config, shapes, from, to string) {
		files := map[string]string{"config.json": config}
		if shapes != "" {
			files["model.safetensors"] = safetensorsFile(shapes)
		}
		model, err := Read(directory(t, files))
		a, errA := ParseMesh(from)
		b, errB := ParseMesh(to)
		if err != nil || errA != nil || errB != nil || len(model.weights)*a.Size()*b.Size() > 1e5 {
			return
		}
		tensors, _, err := model.Tensors(a, b, a.Size())
		if err != nil {
			return
		}
		plan, err := reshard.NewStackedPlan(tensors, reshard.Options{BucketSize: 1 << 40, Latency: 1e9})
		if err == nil {
			err = reshard.CheckStacked(tensors, reshard.Options{BucketSize: 1 << 40, Latency: 1e9}, plan)
		}
		if err != nil && !strings.Contains(err.Error(), "limit") {
			t.Fatal(err)
		}
	})
}

func TestATiedWeightCountsOnceUnderEitherName(t *testing.T) {
	for _, names := range []string{`"lm_head.weight": [5, 6]`, `"embed_tokens.weight": [5, 6]`, `"embed_tokens.weight": [5, 6], "lm_head.weight": [5, 6]`} {
		weights := safetensorsFile(`{` + names + `, "layers.1.norm.weight": [6]}`)
		model, err := Read(directory(t, map[string]string{"model.safetensors": weights, "config.json": `{"tie_word_embeddings": true}`}))
		if err != nil {
			t.Fatal(err)
		}
		mesh := Mesh{1, 2, 1, 1, 1}
		tensors, _, err := model.Tensors(mesh, mesh, 0)
		tensors = slices.DeleteFunc(tensors, func(t reshard.Tensor) bool { return len(t.Shape) == 1 })
		if err != nil || len(tensors) != 1 || !slices.Equal(tensors[0].To[0].Ranks, []int{0, 1}) {
			t.Errorf("%s: got %v with error %v, want one matrix on both stages", names, tensors, err)
		}
	}
}
