//go:build linux

package image

import (
	"fmt"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

const (
	mi      = 1 << 20
	noSpace = "no space left for the image"
)

// smallStore has 20 MiB and 1000 inodes, of which half must stay free.
func smallStore(t *testing.T) *testStore {
	dir := isolatedDir(t)
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=20m,nr_inodes=1000,huge=never"))
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return openStore(t, dir, Options{Threshold: func(disk Space) Space { return Space{disk.Bytes / 2, disk.Inodes / 2} }})
}

// watchThreshold fails the test if the disk is ever seen with less than half of it free.
func watchThreshold(t *testing.T, s *testStore) {
	var watcher sync.WaitGroup
	t.Cleanup(watcher.Wait)
	watcher.Go(func() {
		var disk unix.Statfs_t
		for t.Context().Err() == nil && unix.Statfs(s.dir, &disk) == nil {
			if disk.Bavail < disk.Blocks/2 || disk.Ffree < disk.Files/2 {
				t.Errorf("only %d blocks and %d inodes were free", disk.Bavail, disk.Ffree)
				return
			}
		}
	})
}

// filesOf makes a layer of files that compress to nearly nothing.
func filesOf(prefix string, count, size int) testLayer {
	var files []entry
	for i := range count {
		files = append(files, file(prefix+strconv.Itoa(i), strings.Repeat("x", size)))
	}
	return layerOf(files...)
}

func TestAnImageThatDoesNotFitFailsItsOwnPull(t *testing.T) {
	r := plainRegistry(t)
	for name, c := range map[string]struct {
		layers []testLayer
		// known says that the manifest alone shows it.
		known bool
	}{
		"by-manifest": {[]testLayer{layerOf(file("f", noise(10*mi)))}, true},
		"one-file":    {layers: []testLayer{filesOf("a", 1, 12*mi)}},
		"many-layers": {layers: []testLayer{filesOf("a", 1, 10), filesOf("b", 60, mi/10), filesOf("c", 60, mi/10)}},
		"inodes":      {layers: []testLayer{filesOf("a", 600, 0)}},
	} {
		t.Run(name, func(t *testing.T) {
			r.push(name, c.layers...)
			s := smallStore(t)
			watchThreshold(t, s)
			for try := range 2 {
				r.intercept(nil)
				s.refuses(r.host+"/"+name, "", registry.ReasonPull, noSpace)
				if left := s.count(layersDir) + s.count(imagesDir) + s.count(tmpDir); left > 0 || s.Pulling() != (Space{}) {
					t.Errorf("%d folders are left, and %v counts as being pulled", left, s.Pulling())
				}
				if blobs := r.seen("/blobs/"); len(blobs) > 1 && (c.known || try > 0) {
					t.Errorf("try %d asked for more than the config: %q", try, blobs)
				}
			}
			must(t, unix.Mount("", s.dir, "", unix.MS_REMOUNT, "size=40m,nr_inodes=2000"))
			s.mount("run", r.host+"/"+name, "")
		})
	}
}

func TestAPullRemovesUnusedImagesOnlyIfThatHelps(t *testing.T) {
	r, s := plainRegistry(t), smallStore(t)
	watchThreshold(t, s)
	for name, size := range map[string]int{"unused": 6 * mi, "fits": 6 * mi, "huge": 15 * mi} {
		r.push(name, filesOf(name, 1, size))
	}
	s.mount("run", r.host+"/unused", "")
	s.refuses(r.host+"/fits", "", registry.ReasonPull, noSpace)
	must(t, s.Unmount("run"))
	s.refuses(r.host+"/huge", "", registry.ReasonPull, noSpace)
	s.wantImages("unused:latest")
	s.mount("run", r.host+"/fits", "")
	s.wantImages("fits:latest")
}

func TestOfPullsThatDoNotFitTogetherTheLargestFails(t *testing.T) {
	r, s := plainRegistry(t), smallStore(t)
	watchThreshold(t, s)
	last := layerOf(file("last", ""))
	r.push("large", last, filesOf("large", 7, mi))
	r.push("small", filesOf("small", 4, mi))
	holdBack(r, last)
	large := s.start(t.Context(), "large", r.host+"/large")
	waitFor(t, "the large layer", func() bool { return s.count(layersDir) == 1 })
	s.mount("small", r.host+"/small", "")
	if err := <-large; !strings.Contains(fmt.Sprint(err), noSpace) {
		t.Errorf("the large pull got %v", err)
	}
}

func TestManyPullsAtOnceKeepTheThreshold(t *testing.T) {
	r, s := plainRegistry(t), smallStore(t)
	watchThreshold(t, s)
	var layers []testLayer
	for i := range 4 {
		layers = append(layers, filesOf(strconv.Itoa(i), 6, mi))
		r.push("app"+strconv.Itoa(i), layers[i])
	}
	var together sync.WaitGroup
	together.Add(len(layers))
	r.intercept(func(_ http.ResponseWriter, request *http.Request) bool {
		if request.Method == http.MethodGet && strings.Contains(request.URL.Path, "/manifests/") && len(r.seen("GET /v2/app")) <= len(layers) {
			together.Done()
			together.Wait()
		}
		return false
	})
	var results []<-chan error
	for i := range layers {
		results = append(results, s.start(t.Context(), strconv.Itoa(i), r.host+"/app"+strconv.Itoa(i)))
	}
	pulled := 0
	for _, result := range results {
		if err := <-result; err == nil {
			pulled++
		} else if !strings.Contains(err.Error(), noSpace) {
			t.Error(err)
		}
	}
	if pulled != 1 {
		t.Errorf("%d images were pulled, and one fits", pulled)
	}
}

func TestACriticalPodMayPullUnderPressure(t *testing.T) {
	r, s := plainRegistry(t), smallStore(t)
	r.push("fits", filesOf("a", 1, 5*mi))
	r.push("huge", filesOf("b", 9, mi))
	must(t, os.WriteFile(s.path("other-data"), make([]byte, 12*mi), 0o600))
	s.refuses(r.host+"/fits", "", registry.ReasonPull, noSpace)
	if _, err := s.Mount(t.Context(), "run", registry.Request{Name: r.host + "/huge", Critical: true}); !strings.Contains(fmt.Sprint(err), noSpace) {
		t.Errorf("the huge image got %v", err)
	}
	_, err := s.Mount(t.Context(), "run", registry.Request{Name: r.host + "/fits", Critical: true})
	must(t, err)
	// What is here needs no room.
	s.mount("other", r.host+"/fits", "Always")
}

func TestAPodBetweenTwoRunsKeepsItsImage(t *testing.T) {
	r, s := plainRegistry(t), smallStore(t)
	s.needed = func() []string { return []string{r.host + "/crashing", "not a name"} }
	for _, name := range []string{"crashing", "other"} {
		r.push(name, filesOf(name, 1, 6*mi))
	}
	s.mount("run", r.host+"/crashing", "")
	must(t, s.Unmount("run"))
	s.collect(20 * mi)
	s.refuses(r.host+"/other", "", registry.ReasonPull, noSpace)
	s.wantImages("crashing:latest")

	r.push("crashing", filesOf("mended", 1, 6*mi))
	s.mount("run", r.host+"/crashing", "Always")
}
