package registry

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"strings"

	ggcrv1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sys/unix"
)

// HostPlatforms lists what this machine runs, best first.
func HostPlatforms() []ggcrv1.Platform {
	var host unix.Utsname
	_ = unix.Uname(&host) // fails only on a bad pointer
	return PlatformsFor(runtime.GOARCH, unix.ByteSliceToString(host.Machine[:]))
}

// PlatformsFor lists what a machine runs, best first.
func PlatformsFor(arch, machine string) []ggcrv1.Platform {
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

func normalizeOS(name string) string { return cmp.Or(strings.ToLower(name), "linux") }

// normalize spells a platform as PlatformsFor does. It knows the other names that containerd knows.
func normalize(p ggcrv1.Platform) ggcrv1.Platform {
	arch, variant := strings.ToLower(p.Architecture), strings.TrimPrefix(strings.ToLower(p.Variant), "v")
	switch arch {
	case "x86_64", "x86-64":
		arch = "amd64"
	case "aarch64":
		arch = "arm64"
	case "i386":
		arch, variant = "386", ""
	case "armhf":
		arch, variant = "arm", "7"
	case "armel":
		arch, variant = "arm", "6"
	}
	switch arch + "/" + variant {
	case "amd64/1", "arm64/8", "arm64/8.0":
		variant = ""
	case "arm/":
		variant = "7"
	}
	if variant != "" {
		variant = "v" + variant
	}
	return ggcrv1.Platform{OS: normalizeOS(p.OS), Architecture: arch, Variant: variant}
}

// RunsOn reports whether a machine runs an image whose config names this platform, or none.
// Only 32-bit Arm's variants count, since PlatformsFor knows no others.
func RunsOn(p ggcrv1.Platform, platforms []ggcrv1.Platform) bool {
	return p.Architecture == "" || slices.ContainsFunc(platforms, func(own ggcrv1.Platform) bool {
		return own.Architecture == p.Architecture && (own.Variant == "" || own.Variant == p.Variant)
	})
}

// Choose picks from an index the entry for the best platform, or else one that names none.
func Choose(entries []ggcrv1.Descriptor, platforms []ggcrv1.Platform) (ggcrv1.Descriptor, error) {
	for _, want := range platforms {
		for _, entry := range entries {
			if entry.Platform != nil && normalize(*entry.Platform).Equals(want) {
				return entry, nil
			}
		}
	}
	var offered []string
	for _, entry := range entries {
		if p := entry.Platform; p == nil || p.Architecture == "" && normalizeOS(p.OS) == "linux" {
			return entry, nil
		}
		if entry.Platform.OS != "unknown" { // an attestation
			offered = append(offered, entry.Platform.String())
		}
	}
	return ggcrv1.Descriptor{}, fmt.Errorf("no match for platform in manifest: the node is %s, and the image is for %v", platforms[0], offered)
}
