apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: test.csi.example.com}
spec: {attachRequired: false}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  csi: {driver: test.csi.example.com, volumeHandle: disk}
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteOnce]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: disk}
spec:
  volumeName: disk
  resources: {requests: {storage: 1Mi}}
  accessModes: [ReadWriteOnce]
