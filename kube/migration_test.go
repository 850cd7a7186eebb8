package kube

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	csitranslation "k8s.io/csi-translation-lib"
)

func TestEachMigratedPluginIsTranslated(t *testing.T) {
	var names []string
	for _, source := range []v1.PersistentVolumeSource{
		{AWSElasticBlockStore: &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://zone/vol-1"}},
		{AzureDisk: &v1.AzureDiskVolumeSource{DiskName: "a", DataDiskURI: "b"}},
		{AzureFile: &v1.AzureFilePersistentVolumeSource{SecretName: "a", ShareName: "b"}},
		{Cinder: &v1.CinderPersistentVolumeSource{VolumeID: "a"}},
		{GCEPersistentDisk: &v1.GCEPersistentDiskVolumeSource{PDName: "a"}},
		{PortworxVolume: &v1.PortworxVolumeSource{VolumeID: "a"}},
		{VsphereVolume: &v1.VsphereVirtualDiskVolumeSource{VolumePath: "a"}},
	} {
		volume := &v1.PersistentVolume{Spec: v1.PersistentVolumeSpec{PersistentVolumeSource: source, ClaimRef: &v1.ObjectReference{Namespace: "ns"}}}
		name, _ := csitranslation.New().GetInTreePluginNameFromSpec(volume, nil)
		names = append(names, name)
		if got, err := MigrateVolume(volume); err != nil || got.Spec.CSI.VolumeHandle == "" || volume.Spec.CSI != nil {
			t.Errorf("%s: got %v and the error %v", name, got, err)
		}
	}
	if want := strings.Split(MigratedPlugins, ","); !slices.Equal(names, want) {
		t.Errorf("translated %q, want %q", names, want)
	}
}
