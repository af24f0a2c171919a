package planfile

import (
	"encoding/json"
	"io"

	"github.com/lockstep/lockstep/reshard"
)

type reshardPlan struct {
	Format    string             `json:"format"`
	Version   int                `json:"version"`
	Summary   reshard.Summary    `json:"summary"`
	Tensors   []reshardTensor    `json:"tensors"`
	Buckets   []reshard.Bucket   `json:"buckets"`
	Copies    []reshard.Copy     `json:"copies"`
	Transfers []reshard.Transfer `json:"transfers"`
}

type reshardTensor struct {
	Name        string  `json:"name"`
	Shape       []int64 `json:"shape"`
	ElementSize int     `json:"element_size"`
}

// EncodeReshard writes a resharding plan in the format that docs/formats.md describes.
// No list is null.
func EncodeReshard(w io.Writer, plan *reshard.Plan, tensors []reshard.Tensor) error {
	file := reshardPlan{
		Format: "lockstep.reshard", Version: 1, Summary: plan.Summary,
		Tensors:   make([]reshardTensor, len(tensors)),
		Buckets:   append([]reshard.Bucket{}, plan.Buckets...),
		Copies:    append([]reshard.Copy{}, plan.Copies...),
		Transfers: append([]reshard.Transfer{}, plan.Transfers...),
	}
	for i, t := range tensors {
		file.Tensors[i] = reshardTensor{t.Name, append([]int64{}, t.Shape...), t.ElementSize}
	}
	return json.NewEncoder(w).Encode(file)
}
