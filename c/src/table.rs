//! The layout of `OrtApi`: one table of functions, which each version of the API appends to.

use crate::boundary::{Slot, slot};
use crate::status::{Code, Result, fail};

/// The latest version that the table has.
pub const VERSION: u32 = 31;

macro_rules! table {
    (@lacking $name:ident) => { slot(|| lacking(stringify!($name))) };
    (@lacking $name:ident quiet) => { slot(|| 0_usize) };
    ($($name:ident $(: $quiet:ident)?)*) => {
        #[repr(C)]
        #[allow(non_snake_case)]
        pub struct Api { $(pub $name: Slot),* }

        impl Api {
            /// A table whose functions all say that they are not implemented. A `quiet` one has no
            /// status to say so with, and returns null, 0 or nothing.
            pub fn lacking() -> Self {
                Self { $($name: table!(@lacking $name $($quiet)?)),* }
            }
        }
    };
}

fn lacking(name: &str) -> Result {
    fail(Code::NotImplemented, format!("{name} is not implemented in graphc"))
}

table! {
    // Versions 1 to 17
    CreateStatus GetErrorCode:quiet GetErrorMessage:quiet CreateEnv CreateEnvWithCustomLogger
    EnableTelemetryEvents DisableTelemetryEvents CreateSession CreateSessionFromArray Run
    CreateSessionOptions SetOptimizedModelFilePath CloneSessionOptions SetSessionExecutionMode
    EnableProfiling DisableProfiling EnableMemPattern DisableMemPattern EnableCpuMemArena
    DisableCpuMemArena SetSessionLogId SetSessionLogVerbosityLevel SetSessionLogSeverityLevel
    SetSessionGraphOptimizationLevel SetIntraOpNumThreads SetInterOpNumThreads CreateCustomOpDomain
    CustomOpDomain_Add AddCustomOpDomain RegisterCustomOpsLibrary SessionGetInputCount
    SessionGetOutputCount SessionGetOverridableInitializerCount SessionGetInputTypeInfo
    SessionGetOutputTypeInfo SessionGetOverridableInitializerTypeInfo SessionGetInputName
    SessionGetOutputName SessionGetOverridableInitializerName CreateRunOptions
    RunOptionsSetRunLogVerbosityLevel RunOptionsSetRunLogSeverityLevel RunOptionsSetRunTag
    RunOptionsGetRunLogVerbosityLevel RunOptionsGetRunLogSeverityLevel RunOptionsGetRunTag
    RunOptionsSetTerminate RunOptionsUnsetTerminate CreateTensorAsOrtValue
    CreateTensorWithDataAsOrtValue IsTensor GetTensorMutableData FillStringTensor
    GetStringTensorDataLength GetStringTensorContent CastTypeInfoToTensorInfo
    GetOnnxTypeFromTypeInfo CreateTensorTypeAndShapeInfo SetTensorElementType SetDimensions
    GetTensorElementType GetDimensionsCount GetDimensions GetSymbolicDimensions
    GetTensorShapeElementCount GetTensorTypeAndShape GetTypeInfo GetValueType CreateMemoryInfo
    CreateCpuMemoryInfo CompareMemoryInfo MemoryInfoGetName MemoryInfoGetId MemoryInfoGetMemType
    MemoryInfoGetType AllocatorAlloc AllocatorFree AllocatorGetInfo GetAllocatorWithDefaultOptions
    AddFreeDimensionOverride GetValue GetValueCount CreateValue CreateOpaqueValue GetOpaqueValue
    KernelInfoGetAttribute_float KernelInfoGetAttribute_int64 KernelInfoGetAttribute_string
    KernelContext_GetInputCount KernelContext_GetOutputCount KernelContext_GetInput
    KernelContext_GetOutput ReleaseEnv:quiet ReleaseStatus:quiet ReleaseMemoryInfo:quiet
    ReleaseSession:quiet ReleaseValue:quiet ReleaseRunOptions:quiet ReleaseTypeInfo:quiet
    ReleaseTensorTypeAndShapeInfo:quiet ReleaseSessionOptions:quiet ReleaseCustomOpDomain:quiet
    GetDenotationFromTypeInfo CastTypeInfoToMapTypeInfo CastTypeInfoToSequenceTypeInfo GetMapKeyType
    GetMapValueType GetSequenceElementType ReleaseMapTypeInfo:quiet ReleaseSequenceTypeInfo:quiet
    SessionEndProfiling SessionGetModelMetadata ModelMetadataGetProducerName
    ModelMetadataGetGraphName ModelMetadataGetDomain ModelMetadataGetDescription
    ModelMetadataLookupCustomMetadataMap ModelMetadataGetVersion ReleaseModelMetadata:quiet
    CreateEnvWithGlobalThreadPools DisablePerSessionThreads CreateThreadingOptions
    ReleaseThreadingOptions:quiet ModelMetadataGetCustomMetadataMapKeys
    AddFreeDimensionOverrideByName GetAvailableProviders ReleaseAvailableProviders
    GetStringTensorElementLength GetStringTensorElement FillStringTensorElement
    AddSessionConfigEntry CreateAllocator ReleaseAllocator:quiet RunWithBinding CreateIoBinding
    ReleaseIoBinding:quiet BindInput BindOutput BindOutputToDevice GetBoundOutputNames
    GetBoundOutputValues ClearBoundInputs:quiet ClearBoundOutputs:quiet TensorAt
    CreateAndRegisterAllocator SetLanguageProjection SessionGetProfilingStartTimeNs
    SetGlobalIntraOpNumThreads SetGlobalInterOpNumThreads SetGlobalSpinControl AddInitializer
    CreateEnvWithCustomLoggerAndGlobalThreadPools SessionOptionsAppendExecutionProvider_CUDA
    SessionOptionsAppendExecutionProvider_ROCM SessionOptionsAppendExecutionProvider_OpenVINO
    SetGlobalDenormalAsZero CreateArenaCfg ReleaseArenaCfg:quiet ModelMetadataGetGraphDescription
    SessionOptionsAppendExecutionProvider_TensorRT SetCurrentGpuDeviceId GetCurrentGpuDeviceId
    KernelInfoGetAttributeArray_float KernelInfoGetAttributeArray_int64 CreateArenaCfgV2
    AddRunConfigEntry CreatePrepackedWeightsContainer ReleasePrepackedWeightsContainer:quiet
    CreateSessionWithPrepackedWeightsContainer CreateSessionFromArrayWithPrepackedWeightsContainer
    SessionOptionsAppendExecutionProvider_TensorRT_V2 CreateTensorRTProviderOptions
    UpdateTensorRTProviderOptions GetTensorRTProviderOptionsAsString
    ReleaseTensorRTProviderOptions:quiet EnableOrtCustomOps RegisterAllocator UnregisterAllocator
    IsSparseTensor CreateSparseTensorAsOrtValue FillSparseTensorCoo FillSparseTensorCsr
    FillSparseTensorBlockSparse CreateSparseTensorWithValuesAsOrtValue UseCooIndices UseCsrIndices
    UseBlockSparseIndices GetSparseTensorFormat GetSparseTensorValuesTypeAndShape
    GetSparseTensorValues GetSparseTensorIndicesTypeShape GetSparseTensorIndices HasValue
    KernelContext_GetGPUComputeStream GetTensorMemoryInfo GetExecutionProviderApi
    SessionOptionsSetCustomCreateThreadFn SessionOptionsSetCustomThreadCreationOptions
    SessionOptionsSetCustomJoinThreadFn SetGlobalCustomCreateThreadFn
    SetGlobalCustomThreadCreationOptions SetGlobalCustomJoinThreadFn SynchronizeBoundInputs
    SynchronizeBoundOutputs SessionOptionsAppendExecutionProvider_CUDA_V2 CreateCUDAProviderOptions
    UpdateCUDAProviderOptions GetCUDAProviderOptionsAsString ReleaseCUDAProviderOptions:quiet
    SessionOptionsAppendExecutionProvider_MIGraphX AddExternalInitializers CreateOpAttr
    ReleaseOpAttr:quiet CreateOp InvokeOp ReleaseOp:quiet SessionOptionsAppendExecutionProvider
    CopyKernelInfo ReleaseKernelInfo:quiet GetTrainingApi:quiet
    SessionOptionsAppendExecutionProvider_CANN CreateCANNProviderOptions UpdateCANNProviderOptions
    GetCANNProviderOptionsAsString ReleaseCANNProviderOptions:quiet MemoryInfoGetDeviceType:quiet
    UpdateEnvWithCustomLogLevel SetGlobalIntraOpThreadAffinity RegisterCustomOpsLibrary_V2
    RegisterCustomOpsUsingFunction KernelInfo_GetInputCount KernelInfo_GetOutputCount
    KernelInfo_GetInputName KernelInfo_GetOutputName KernelInfo_GetInputTypeInfo
    KernelInfo_GetOutputTypeInfo KernelInfoGetAttribute_tensor HasSessionConfigEntry
    GetSessionConfigEntry SessionOptionsAppendExecutionProvider_Dnnl CreateDnnlProviderOptions
    UpdateDnnlProviderOptions GetDnnlProviderOptionsAsString ReleaseDnnlProviderOptions:quiet
    KernelInfo_GetNodeName KernelInfo_GetLogger KernelContext_GetLogger Logger_LogMessage
    Logger_GetLoggingSeverityLevel KernelInfoGetConstantInput_tensor CastTypeInfoToOptionalTypeInfo
    GetOptionalContainedTypeInfo GetResizedStringTensorElementBuffer KernelContext_GetAllocator
    GetBuildInfoString:quiet CreateROCMProviderOptions UpdateROCMProviderOptions
    GetROCMProviderOptionsAsString ReleaseROCMProviderOptions:quiet CreateAndRegisterAllocatorV2
    RunAsync UpdateTensorRTProviderOptionsWithValue GetTensorRTProviderOptionsByName
    UpdateCUDAProviderOptionsWithValue GetCUDAProviderOptionsByName KernelContext_GetResource
    SetUserLoggingFunction ShapeInferContext_GetInputCount ShapeInferContext_GetInputTypeShape
    ShapeInferContext_GetAttribute ShapeInferContext_SetOutputTypeShape SetSymbolicDimensions
    ReadOpAttr SetDeterministicCompute KernelContext_ParallelFor
    SessionOptionsAppendExecutionProvider_OpenVINO_V2
    // 18 to 22
    SessionOptionsAppendExecutionProvider_VitisAI KernelContext_GetScratchBuffer
    KernelInfoGetAllocator AddExternalInitializersFromFilesInMemory CreateLoraAdapter
    CreateLoraAdapterFromArray ReleaseLoraAdapter:quiet RunOptionsAddActiveLoraAdapter
    SetEpDynamicOptions ReleaseValueInfo:quiet ReleaseNode:quiet ReleaseGraph:quiet
    ReleaseModel:quiet GetValueInfoName GetValueInfoTypeInfo GetModelEditorApi:quiet
    CreateTensorWithDataAndDeleterAsOrtValue SessionOptionsSetLoadCancellationFlag
    GetCompileApi:quiet CreateKeyValuePairs:quiet AddKeyValuePair:quiet GetKeyValue:quiet
    GetKeyValuePairs:quiet RemoveKeyValuePair:quiet ReleaseKeyValuePairs:quiet
    RegisterExecutionProviderLibrary UnregisterExecutionProviderLibrary GetEpDevices
    SessionOptionsAppendExecutionProvider_V2 SessionOptionsSetEpSelectionPolicy
    SessionOptionsSetEpSelectionPolicyDelegate HardwareDevice_Type:quiet
    HardwareDevice_VendorId:quiet HardwareDevice_Vendor:quiet HardwareDevice_DeviceId:quiet
    HardwareDevice_Metadata:quiet EpDevice_EpName:quiet EpDevice_EpVendor:quiet
    EpDevice_EpMetadata:quiet EpDevice_EpOptions:quiet EpDevice_Device:quiet GetEpApi:quiet
    // 23
    GetTensorSizeInBytes AllocatorGetStats CreateMemoryInfo_V2 MemoryInfoGetDeviceMemType:quiet
    MemoryInfoGetVendorId:quiet ValueInfo_GetValueProducer ValueInfo_GetValueNumConsumers
    ValueInfo_GetValueConsumers ValueInfo_GetInitializerValue ValueInfo_GetExternalInitializerInfo
    ValueInfo_IsRequiredGraphInput ValueInfo_IsOptionalGraphInput ValueInfo_IsGraphOutput
    ValueInfo_IsConstantInitializer ValueInfo_IsFromOuterScope Graph_GetName Graph_GetModelPath
    Graph_GetOnnxIRVersion Graph_GetNumOperatorSets Graph_GetOperatorSets Graph_GetNumInputs
    Graph_GetInputs Graph_GetNumOutputs Graph_GetOutputs Graph_GetNumInitializers
    Graph_GetInitializers Graph_GetNumNodes Graph_GetNodes Graph_GetParentNode Graph_GetGraphView
    Node_GetId Node_GetName Node_GetOperatorType Node_GetDomain Node_GetSinceVersion
    Node_GetNumInputs Node_GetInputs Node_GetNumOutputs Node_GetOutputs Node_GetNumImplicitInputs
    Node_GetImplicitInputs Node_GetNumAttributes Node_GetAttributes Node_GetAttributeByName
    OpAttr_GetTensorAttributeAsOrtValue OpAttr_GetType OpAttr_GetName Node_GetNumSubgraphs
    Node_GetSubgraphs Node_GetGraph Node_GetEpName ReleaseExternalInitializerInfo:quiet
    ExternalInitializerInfo_GetFilePath:quiet ExternalInitializerInfo_GetFileOffset:quiet
    ExternalInitializerInfo_GetByteSize:quiet GetRunConfigEntry:quiet EpDevice_MemoryInfo:quiet
    CreateSharedAllocator GetSharedAllocator ReleaseSharedAllocator GetTensorData
    GetSessionOptionsConfigEntries SessionGetMemoryInfoForInputs SessionGetMemoryInfoForOutputs
    SessionGetEpDeviceForInputs CreateSyncStreamForEpDevice SyncStream_GetHandle:quiet
    ReleaseSyncStream:quiet CopyTensors Graph_GetModelMetadata GetModelCompatibilityForEpDevices
    CreateExternalInitializerInfo
    // 24 to 31
    TensorTypeAndShape_HasShape:quiet KernelInfo_GetConfigEntries KernelInfo_GetOperatorDomain
    KernelInfo_GetOperatorType KernelInfo_GetOperatorSinceVersion GetInteropApi:quiet
    SessionGetEpDeviceForOutputs GetNumHardwareDevices GetHardwareDevices
    GetHardwareDeviceEpIncompatibilityDetails DeviceEpIncompatibilityDetails_GetReasonsBitmask
    DeviceEpIncompatibilityDetails_GetNotes DeviceEpIncompatibilityDetails_GetErrorCode
    ReleaseDeviceEpIncompatibilityDetails:quiet GetCompatibilityInfoFromModel
    GetCompatibilityInfoFromModelBytes CreateEnvWithOptions Session_GetEpGraphAssignmentInfo
    EpAssignedSubgraph_GetEpName EpAssignedSubgraph_GetNodes EpAssignedNode_GetName
    EpAssignedNode_GetDomain EpAssignedNode_GetOperatorType RunOptionsSetSyncStream:quiet
    GetTensorElementTypeAndShapeDataReference RunOptionsEnableProfiling RunOptionsDisableProfiling
    KernelInfoGetAttributeArray_string SetPerSessionThreadPoolCallbacks GetMemPatternEnabled
    GetSessionExecutionMode SessionReleaseCapturedGraph GetExperimentalFunction:quiet
    KernelContext_GetSyncStream SessionOptionsSetWeightlessSourceModelBuffer
    KernelContext_GetPreallocatedOutput SessionOptionsSetEpContextDataReadFunc
    GetModelPackageApi:quiet
}

const _: () = assert!(size_of::<Api>() == 428 * size_of::<usize>());
