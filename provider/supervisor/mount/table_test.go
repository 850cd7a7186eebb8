//go:build linux

package mount

import (
	"slices"
	"testing"
)

func TestAliasesTellTheExportsOfOneNFSServerApart(t *testing.T) {
	table := Table{
		"/home":    {Mountpoint: "/home", Minor: 50, Root: "/", FSType: "nfs4", Source: "server:/export/home"},
		"/project": {Mountpoint: "/project", Minor: 50, Root: "/", FSType: "nfs4", Source: "server:/export/project"},
		"/all":     {Mountpoint: "/all", Minor: 50, Root: "/", FSType: "nfs4", Source: "server:/export"},
		"/other":   {Mountpoint: "/other", Minor: 51, Root: "/", FSType: "nfs4", Source: "other:/export"},
	}
	if got, want := table.Aliases("/home/alice"), []string{"/all/home/alice"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
