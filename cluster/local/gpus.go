package local

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// findGPUs returns the ids by which CUDA knows the GPUs that this process may use.
func findGPUs() []string {
	if list, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); set {
		return parseVisible(list)
	}
	// A container has only its own GPUs' devices, and CUDA numbers those from 0.
	devices, _ := filepath.Glob("/dev/nvidia[0-9]*")
	ids := make([]string, len(devices))
	for i := range ids {
		ids[i] = strconv.Itoa(i)
	}
	return ids
}

// parseVisible reads CUDA_VISIBLE_DEVICES as CUDA does: the list ends at the first entry that
// names no device, such as -1, and one that names a device twice is void.
func parseVisible(list string) (ids []string) {
	for id := range strings.SplitSeq(list, ",") {
		id = strings.TrimSpace(id)
		if index, err := strconv.ParseUint(id, 10, 16); err == nil {
			id = strconv.FormatUint(index, 10)
		} else if !strings.HasPrefix(id, "GPU-") && !strings.HasPrefix(id, "MIG-") {
			break
		}
		if slices.Contains(ids, id) {
			return nil
		}
		ids = append(ids, id)
	}
	return ids
}
