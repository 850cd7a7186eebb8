//go:build linux

package image

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

func TestLargestDownload(t *testing.T) {
	r := plainRegistry(t)
	// Not compressed, and with more padding than content, so that the download is the larger size.
	padded := func(name string) testLayer {
		plain := slices.Concat(layerOf(file(name, "x")).plain, make([]byte, 32<<10))
		return testLayer{plain, plain}
	}
	a, b := padded("a"), padded("b")
	r.push("app", a, b)
	size := int64(len(a.blob) + len(b.blob))

	r.intercept(nil)
	newStore(t, Options{Registry: registry.Options{MaxSize: setting.Bytes(size - 1)}}).refuses(r.host+"/app", "", registry.ReasonPull, "to download, the most that VKUBELET_IMAGE_MAX_SIZE allows")
	if asked := append(r.seen(digestOf(a.blob).Hex), r.seen(digestOf(b.blob).Hex)...); len(asked) > 0 {
		t.Errorf("layers were fetched: %q", asked)
	}
	wantFile(t, newStore(t, Options{Registry: registry.Options{MaxSize: setting.Bytes(size)}}).mount("run", r.host+"/app", ""), "b", "x")
}

func TestLargestUnpackedImage(t *testing.T) {
	const limit = 1 << 20
	const refusal = "larger than 1Mi unpacked"
	r := plainRegistry(t)
	half := strings.Repeat("x", limit/2-registry.EntryCost)
	r.push("fits", layerOf(file("a", half)), layerOf(file("b", half)))
	wantFile(t, newStore(t, Options{Registry: registry.Options{MaxSize: limit}}).mount("run", r.host+"/fits", ""), "b", half)

	var empty []entry
	for i := range limit/registry.EntryCost + 1 {
		empty = append(empty, file(fmt.Sprint(i), ""))
	}
	for name, layers := range map[string][]testLayer{
		"one-byte-more": {layerOf(file("a", half)), layerOf(file("b", half+"x"))},
		"empty-files":   {layerOf(empty...)},
		"deep-folders":  {layerOf(file(strings.Repeat("d/", limit/registry.EntryCost)+"f", ""))},
		"endless-end":   {compressed(append(layerOf(file("a", "")).plain, make([]byte, limit)...))},
	} {
		r.push(name, layers...)
		s := newStore(t, Options{Registry: registry.Options{MaxSize: limit}})
		for range 2 {
			r.intercept(nil)
			s.refuses(r.host+"/"+name, "", registry.ReasonPull, refusal)
			if s.count(imagesDir)+s.count(layersDir) != 0 {
				t.Errorf("some of %s was kept", name)
			}
		}
		if blobs := r.seen("/blobs/"); len(blobs) > 1 {
			t.Errorf("the retry of %s asked for more than the config: %q", name, blobs)
		}
	}

	// A layer that the node has already is part of the size.
	s, base := newStore(t, Options{Registry: registry.Options{MaxSize: limit}}), layerOf(file("a", half+half))
	r.push("base", base)
	r.push("derived", base, layerOf(file("b", half)))
	s.mount("run", r.host+"/base", "")
	s.refuses(r.host+"/derived", "", registry.ReasonPull, refusal)
}
