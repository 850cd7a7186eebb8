package tunnel_test

import (
	"slices"
	"testing"

	"github.com/vkubelet/vkubelet/provider/tunnel"
)

func TestAFloodDisplacesItsOwnHandshakes(t *testing.T) {
	all := tunnel.Handshakes[string]{Max: 4}
	var dropped []int
	begin := func(id int, source string) *tunnel.Handshake[string] {
		return all.Begin(source, func() { dropped = append(dropped, id) })
	}
	begin(0, "node")
	begin(1, "flood").Attribute("job")
	begin(2, "flood").End()
	for id := 3; id < 8; id++ {
		begin(id, "flood")
	}
	if want := []int{3, 4, 5}; !slices.Equal(dropped, want) {
		t.Errorf("dropped %v, want %v", dropped, want)
	}
}
