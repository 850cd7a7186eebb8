package cli

import (
	"io"
	"os"
	"path/filepath"
	"testing"
)

func TestCommandsByHandSeeTheServicesSettings(t *testing.T) {
	path := filepath.Join(t.TempDir(), "vkubelet.env")
	if err := os.WriteFile(path, []byte("VKUBELET_PROVIDER=mock\nVKUBELET_ZONE=file\nVKUBELET_REGION=file\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	withServiceSettings := func(environ map[string]string) map[string]string {
		return (&invocation{environ: environ, stderr: io.Discard}).withServiceSettings(path)
	}
	merged := withServiceSettings(map[string]string{"VKUBELET_ZONE": "shell", "KUBECONFIG": "/admin"})
	if got := merged["VKUBELET_ZONE"] + " " + merged["VKUBELET_REGION"] + merged["KUBECONFIG"]; got != "shell file" {
		t.Errorf("zone and region come from %s", got)
	}
	if alone := withServiceSettings(map[string]string{"VKUBELET_PROVIDER": "process"}); len(alone) != 1 {
		t.Errorf("an environment that names a provider got %v", alone)
	}
}
