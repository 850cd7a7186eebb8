//go:build linux

package image

import (
	"fmt"
	"runtime"
	"slices"
	"strings"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sys/unix"
)

func hostPlatforms() []ggcrv1.Platform {
	var host unix.Utsname
	_ = unix.Uname(&host) // fails only on a bad pointer
	return platformsFor(runtime.GOARCH, unix.ByteSliceToString(host.Machine[:]))
}

// platformsFor lists what a machine runs, best first.
func platformsFor(arch, machine string) []ggcrv1.Platform {
	linux := func(arch, variant string) ggcrv1.Platform {
		return ggcrv1.Platform{OS: "linux", Architecture: arch, Variant: variant}
	}
	arm := []ggcrv1.Platform{linux("arm", "v8"), linux("arm", "v7"), linux("arm", "v6"), linux("arm", "v5")}
	switch arch {
	case "amd64":
		return []ggcrv1.Platform{linux(arch, ""), linux("386", "")}
	case "arm64":
		return append([]ggcrv1.Platform{linux(arch, "")}, arm...)
	case "arm":
		return arm[max(0, slices.IndexFunc(arm, func(p ggcrv1.Platform) bool { return strings.HasPrefix(machine, "arm"+p.Variant) })):]
	default:
		return []ggcrv1.Platform{linux(arch, "")}
	}
}

// normalize spells a platform as platformsFor does.
func normalize(p ggcrv1.Platform) ggcrv1.Platform {
	variant := strings.TrimPrefix(p.Variant, "v")
	switch p.Architecture + "/" + variant {
	case "amd64/1", "arm64/8", "arm64/8.0":
		variant = ""
	case "arm/":
		variant = "7"
	}
	if variant != "" {
		variant = "v" + variant
	}
	return ggcrv1.Platform{OS: p.OS, Architecture: p.Architecture, Variant: variant}
}

// choose picks from an index the entry for the best platform, or else one that names none.
func choose(entries []ggcrv1.Descriptor, platforms []ggcrv1.Platform) (ggcrv1.Descriptor, error) {
	for _, want := range platforms {
		for _, entry := range entries {
			if entry.Platform != nil && normalize(*entry.Platform).Equals(want) {
				return entry, nil
			}
		}
	}
	var offered []string
	for _, entry := range entries {
		if entry.Platform == nil {
			return entry, nil
		}
		if entry.Platform.OS != "unknown" { // an attestation
			offered = append(offered, entry.Platform.String())
		}
	}
	return ggcrv1.Descriptor{}, fmt.Errorf("no match for platform in manifest: the node is %s, and the image is for %v", platforms[0], offered)
}
