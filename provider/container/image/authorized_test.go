//go:build linux

package image

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/registry"
)

func TestAnAuthorizedPodGetsThePrivateImageThatItRanAfterTheTagHasMoved(t *testing.T) {
	r, s := plainRegistry(t), newStore(t, Options{})
	name, good := r.host+"/app", secret("a", auths(r.host, "good"))
	r.push("app", layerOf(file("f", "old")))
	r.intercept(needPassword)
	ran := s.mount("first", name, v1.PullAlways, good).ImageID
	r.intercept(nil)
	r.push("app", layerOf(file("f", "new")))
	r.intercept(needPassword)
	wantFile(t, s.mount("other", name, v1.PullAlways, good), "f", "new")

	s.refuses(ran, v1.PullNever, registry.ReasonNeverPull, "not present")
	rootfs, err := s.Mount(t.Context(), "second", registry.Request{Name: ran, Policy: v1.PullNever, Authorized: true})
	must(t, err)
	t.Cleanup(func() { must(t, s.Unmount("second")) })
	wantFile(t, rootfs, "f", "old")
}
