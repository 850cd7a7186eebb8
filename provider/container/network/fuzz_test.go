//go:build linux

package network

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider/setting"
)

// FuzzClusterConfig checks that a configuration that is accepted can be used once it is recorded. No plugin is run.
func FuzzClusterConfig(f *testing.F) {
	f.Add([]byte(`{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"a","ipam":{"type":"a"}}]}`), true)
	f.Add([]byte(`{"cniVersion":"0.4.0","name":"n","type":"a"}`), false)
	f.Add([]byte(`{"name":"../n","plugins":[]}`), true)
	f.Add([]byte(`null`), false)
	f.Add([]byte(`{"name":"n","plugins":[null]}`), true)
	bin := f.TempDir()
	must(f, os.WriteFile(filepath.Join(bin, "a"), nil, 0o600))
	f.Fuzz(func(t *testing.T, content []byte, isList bool) {
		options, name := Options{BinDirs: []string{bin}, ConfDir: setting.Path(t.TempDir())}, "10.conf"
		if isList {
			name += "list"
		}
		must(t, os.WriteFile(filepath.Join(string(options.ConfDir), name), content, 0o600))
		conf, err := options.clusterConfig()
		if err != nil {
			if !strings.Contains(err.Error(), name) {
				t.Errorf("the error names no file: %v", err)
			}
			return
		}
		list, err := conf.list()
		if err != nil || list.Name != conf.Name || len(list.Plugins) == 0 || len(list.Plugins) != len(conf.Plugins) || options.findPluginsOf(list) != nil {
			t.Errorf("%q was accepted, and then gives %+v, %v", content, list, err)
		}
	})
}
