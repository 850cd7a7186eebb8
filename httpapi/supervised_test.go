package httpapi_test

import (
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func TestStreamsThatARuntimeLacksAreNotImplemented(t *testing.T) {
	runtime := struct{ supervisor.Runtime }{}
	pods, err := supervisor.Open(t.Context(), provider.Host{StateDir: t.TempDir()}, supervisor.Config{Name: "bare", Runtime: runtime})
	must(t, err)
	n := startNode(t, pods)
	n.get("/exec/default/web/app?command=true&output=1", 501, "does not support exec")
	n.get("/attach/default/web/app?output=1", 501, "does not support attach")
}
