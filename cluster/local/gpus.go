package local

import (
	"cmp"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// findGPUs returns the ids by which CUDA or ROCm knows the GPUs that this process may use.
func findGPUs() []string {
	return gpusIn(os.DirFS("/"), func() string {
		listing, _ := exec.Command("nvidia-smi", "-L").Output() // without it, no part can be named
		return string(listing)
	})
}

var migDevice = regexp.MustCompile(`\(UUID: (MIG-[\w/-]+)\)`)

func gpusIn(root fs.FS, nvidiaSMI func() string) []string {
	amd := countAMD(root)
	if list := os.Getenv("HIP_VISIBLE_DEVICES"); amd > 0 && list != "" {
		return parseVisible(list)
	} else if list, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); set {
		return parseVisible(list)
	} else if list, set := os.LookupEnv("ROCR_VISIBLE_DEVICES"); set && amd > 0 {
		return firstIDs(min(amd, len(parseVisible(list)))) // HIP numbers what ROCr leaves from 0
	}

	// Once a GPU is divided, CUDA uses only the parts, and those by their UUIDs.
	if parts, _ := fs.Glob(root, "proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*"); parts != nil {
		var ids []string
		for _, match := range migDevice.FindAllStringSubmatch(nvidiaSMI(), -1) {
			ids = append(ids, match[1])
		}
		if ids != nil {
			return ids
		}
	}
	// A container has only its own GPUs' devices, and CUDA numbers those from 0.
	devices, _ := fs.Glob(root, "dev/nvidia[0-9]*")
	return firstIDs(cmp.Or(len(devices), amd))
}

var renderMinor = regexp.MustCompile(`(?m)^drm_render_minor ([1-9]\d*)$`)

// countAMD counts the kernel driver's compute nodes whose device is here. CPUs have none.
func countAMD(root fs.FS) (count int) {
	nodes, _ := fs.Glob(root, "sys/class/kfd/kfd/topology/nodes/*/properties")
	for _, node := range nodes {
		properties, _ := fs.ReadFile(root, node) // a container may not read other GPUs'
		if match := renderMinor.FindSubmatch(properties); match != nil {
			if _, err := fs.Stat(root, path.Join("dev/dri", "renderD"+string(match[1]))); err == nil {
				count++
			}
		}
	}
	return count
}

func firstIDs(count int) []string {
	ids := make([]string, count)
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
